from groupwise.cli.main import main

main()
