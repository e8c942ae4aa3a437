"""Generated images, in one file or in several."""
