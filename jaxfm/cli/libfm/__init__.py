"""`jaxfm libfm`: the command line of libFM, translated onto `fit`. Only `flags` loads for help."""
