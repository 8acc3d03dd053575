from sandyard.cli import main

main()
