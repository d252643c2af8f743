from stower.cli.main import main

main()
