"""Host code: labels, ids, validation, growth, saving and loading. Use it through `jaxcl`."""
