"""A decoder's logits for one sequence, without a cache."""

import jax

logits_of = jax.jit(lambda decoder, ids: decoder(ids[None])[0])
