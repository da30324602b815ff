from slipstream_bench.commands.main import main

main()
