"""What the back ends for NVIDIA's GPUs share. It is no back end itself, and imports none."""
