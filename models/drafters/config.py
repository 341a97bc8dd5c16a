"""The shapes of the neural drafters. All values are frozen and hashable."""

from dataclasses import dataclass

from models.config import AttentionConfig, FeedForwardConfig, GdnConfig, ModelConfig
from models.drafters.interface import MAX_DRAFTS
from pallas_kernels.errors import InputError


@dataclass(frozen=True)
class DrafterConfig:
    stack: ModelConfig
    """Its own layers. The vocabulary and the width are those of its target, whose embedding and head it borrows."""
    target_layers: int

    @property
    def name(self) -> str:
        raise NotImplementedError

    def fault(self) -> str | None:
        """Why no drafter can have this shape, if a file should give it."""
        raise NotImplementedError

    def check(self, target: ModelConfig) -> None:
        sizes = {
            "a vocabulary": (self.stack.vocab, target.vocab),
            "a width": (self.stack.hidden, target.hidden),
            "a number of layers": (self.target_layers, len(target.layers)),
        }
        for what, (wanted, found) in sizes.items():
            if wanted != found:
                raise InputError(
                    f"this {self.name} drafter is for a target with {what} of {wanted}, and the model has {found}; "
                    "give the spec.source that was made for this model"
                )


@dataclass(frozen=True)
class MtpConfig(DrafterConfig):
    @property
    def name(self) -> str:
        return "mtp"

    def fault(self) -> str | None:
        first, *others = self.stack.layers
        return (
            "an mtp drafter must have one layer, with attention"
            if others or isinstance(first.mixer, GdnConfig)
            else None
        )


@dataclass(frozen=True)
class DFlash2Config:
    """What DFlash2 adds: a dynamic convolution around each sublayer, and a selector."""

    conv_taps: int
    conv_group: int
    """How many channels share the dynamic part of a tap."""
    selector_rank: int
    candidates: int


@dataclass(frozen=True)
class DFlashConfig(DrafterConfig):
    taps: tuple[int, ...]
    """The target layers whose outputs it reads."""
    causal: tuple[bool, ...]
    """For each layer, whether a row of the block is blind to the later ones."""
    mask_token: int
    block: int
    """The rows that it was trained on: the anchor's and one for each draft. It runs with any number."""
    second: DFlash2Config | None

    @property
    def name(self) -> str:
        return "dflash" if self.second is None else "dflash2"

    def fault(self) -> str | None:
        stack, second = self.stack, self.second
        if len(self.causal) != len(stack.layers):
            return f"causal has {len(self.causal)} entries for {len(stack.layers)} layers"
        for layer, causal in zip(stack.layers, self.causal, strict=True):
            if not (isinstance(layer.mixer, AttentionConfig) and isinstance(layer.feed_forward, FeedForwardConfig)):
                return "a dflash drafter's layers must have attention and a dense feed-forward"
            if not causal and (window := layer.mixer.window) and window <= MAX_DRAFTS:
                return f"a sliding window of {window}, shorter than a block of {MAX_DRAFTS + 1}, needs causal layers"
        if not all(0 <= tap < self.target_layers for tap in self.taps):
            return f"it reads the target's layers {list(self.taps)}, of 0 to {self.target_layers - 1}"
        if not 0 <= self.mask_token < stack.vocab:
            return f"the mask token {self.mask_token} is not in a vocabulary of {stack.vocab}"
        if second and stack.hidden % second.conv_group:
            return f"the convolution's groups of {second.conv_group} do not divide a width of {stack.hidden}"
        if second and second.candidates > stack.vocab:
            return f"the selector's {second.candidates} candidates exceed a vocabulary of {stack.vocab}"
        return None
