"""Reading images, videos and annotation formats, and reading and writing prepared datasets."""
