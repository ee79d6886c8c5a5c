from cnnviz_cli.cli.app import main

main()
