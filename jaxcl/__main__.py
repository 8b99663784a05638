"""`python -m jaxcl` is the `jaxcl` command."""

from jaxcl.cli import main

if __name__ == "__main__":
    main()
