from chaoscast.cli import main

main()
