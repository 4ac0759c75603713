"""Change between surveys: which survey counts where, the significance of a difference, and alignment."""
