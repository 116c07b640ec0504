from embryo_dist.cli import main

raise SystemExit(main())
