from slipstream_server.cli.main import main

main()
