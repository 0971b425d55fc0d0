"""Every private name of torch that ep_ops uses."""
