# A block of drafts in one pass, from the checkpoint in spec.source.
name: dflash
