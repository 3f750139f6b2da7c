from forerun.cli import main

raise SystemExit(main())
