from silomark.cli import main

main()
