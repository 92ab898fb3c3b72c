"""The mathematics of the adaptations: arrays in, arrays out."""
