"""The ops and checks that span the ranks of `torch.distributed`."""
