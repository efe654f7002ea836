"""Another name for generate.py."""

from generate import main

if __name__ == "__main__":
    main()
