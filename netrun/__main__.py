from netrun.cli import main

main()
