from hpkern.cli.process import main

main()
