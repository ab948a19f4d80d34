# Plain `pulumi preview` and `pulumi up` on the demo's stack. See docs/python.md.
name: demo
description: The pools of examples/demo/poolform.yaml
main: examples/demo/
runtime:
  name: python
  options:
    virtualenv: .venv
plugins:
  providers:
    - name: poolform
      path: .venv/bin
