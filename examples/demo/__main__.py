"""The Pulumi program of the spec beside this file, for the plain `pulumi` command."""

from poolform.api.pulumi_program import main

main()
