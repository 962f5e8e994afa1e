"""Records of any table, scored with a table model."""
