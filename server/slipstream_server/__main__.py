from slipstream_server.cli import main

main()
