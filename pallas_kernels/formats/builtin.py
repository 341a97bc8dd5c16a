"""The formats that have names."""

import dataclasses
from collections.abc import Mapping

from pallas_kernels.formats.absmax import AbsMax
from pallas_kernels.formats.calibration import Calibration
from pallas_kernels.formats.clipped import Clipped
from pallas_kernels.formats.codec import CacheFormat
from pallas_kernels.formats.e8 import E8
from pallas_kernels.formats.floats import Fp8, Plain
from pallas_kernels.formats.kivi import kivi
from pallas_kernels.formats.lloyd_max import LloydMax
from pallas_kernels.formats.nvfp4 import Nvfp4
from pallas_kernels.formats.transforms import Hadamard
from pallas_kernels.formats.turboquant import TurboQuantMse

_ROTATED = Hadamard()
_K8 = AbsMax(bits=8, group=64, transform=_ROTATED)
_V4 = AbsMax(bits=4, group=32)

FORMATS: Mapping[str, CacheFormat] = {
    format.name: format
    for format in (
        CacheFormat("f32", Plain(dtype="float32", bits=32), Plain(dtype="float32", bits=32)),
        CacheFormat("bf16", Plain(dtype="bfloat16"), Plain(dtype="bfloat16")),
        CacheFormat("fp16", Plain(dtype="float16"), Plain(dtype="float16")),
        CacheFormat("fp8", Fp8(transform=_ROTATED), Fp8()),
        CacheFormat("int8", _K8, AbsMax(bits=8, group=64)),
        CacheFormat("int4", AbsMax(bits=4, group=64), AbsMax(bits=4, group=64)),
        CacheFormat("rk8v4", _K8, _V4),
        CacheFormat("rk4v4", LloydMax(group=64, transform=_ROTATED), _V4),
        CacheFormat("rk4v4_e8", E8(group=64, transform=_ROTATED), _V4),
        CacheFormat("rot4", Clipped(bits=4, transform=_ROTATED), Clipped(bits=4, transform=_ROTATED)),
    )
}
"""Those that `cache=all` runs."""

_PUBLISHED = {"turbo_mse2": TurboQuantMse(bits=2), "turbo_mse4": TurboQuantMse(bits=4), "nvfp4": Nvfp4()}
NAMED: Mapping[str, CacheFormat] = {
    **FORMATS,
    **{format.name: format for format in (kivi(2), kivi(4))},
    **{name: CacheFormat(name, codec, codec) for name, codec in _PUBLISHED.items()},
    "rot4_cal": dataclasses.replace(FORMATS["rot4"], name="rot4_cal", sink=4, recent=32, calibration=Calibration()),
}
"""With those that run only when they are asked for: the published baselines, and the one that needs a model."""
