"""One module per dataset: the only code that knows its layout and units."""
