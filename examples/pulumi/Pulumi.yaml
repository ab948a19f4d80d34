name: own-program
description: A pool of poolform's beside a resource of the program's own
runtime: python
