# DFlash with its dynamic convolutions and candidate selector.
name: dflash2
