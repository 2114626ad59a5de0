"""The front's side of generation: admission, and the journal of live requests."""
