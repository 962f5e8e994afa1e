"""Each stream's own rules: its spec, files, processor, views, queries and commands."""
