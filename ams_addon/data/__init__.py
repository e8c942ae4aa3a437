"""Where batches come from: pools of images, DataLoaders, mixing with generated images, and augmentation."""
