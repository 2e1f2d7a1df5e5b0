from jaxhooks.cli import main

main(prog_name="jaxhooks")
