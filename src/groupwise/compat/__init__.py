"""Adapters for TRL, verl, TorchRL and Trinity-RFT. They only translate: the loss and the loop are groupwise's own."""
