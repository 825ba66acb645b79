"""Random networks on every kernel set, delegate and export."""
