"""Objects in a folder or a bucket: transfers, credentials, and errors that say what to set."""
