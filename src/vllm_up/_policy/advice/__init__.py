"""What the user can do about each cause. A line is one way, and the likeliest comes first."""
