# The shape of GLM-4.7-Flash, with random weights.
preset: glm47_flash
