from finitely.cli import main

main()
