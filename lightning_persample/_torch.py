"""Every private name of torch that the package uses. `tests/test_torch.py` pins each one."""
