from npamp_guard.cli.main import main

main()
