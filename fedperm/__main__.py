from fedperm.cli import main

main()
