from cukern.cli import main

raise SystemExit(main())
