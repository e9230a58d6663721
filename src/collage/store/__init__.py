"""Programs that open their own sessions: recording their models, and serving them bundles."""
