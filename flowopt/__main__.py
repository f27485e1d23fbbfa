from flowopt.cli import main

raise SystemExit(main())
