"""`kv_transfer_params`: the signed ticket that a router carries from prefill to decode."""
