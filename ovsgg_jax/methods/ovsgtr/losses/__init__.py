"""The losses of OvSGTR. Each function returns sums over one image, which `objective` normalizes."""
