# HuggingFaceTB/SmolLM2-135M-Instruct, downloaded on first use.
preset: smollm2_135m
