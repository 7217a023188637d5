"""Spares Triton's interpreter two kinds of work that change no result, and take nearly half of its time."""

from dataclasses import replace

from triton.runtime.interpreter import InterpretedFunction, interpreter_builder


def speed_up():
    # It works out whether each integer operation overflows, and outside Triton's debug mode never looks at the answer.
    options = interpreter_builder.options
    interpreter_builder.options = replace(options, sanitize_overflow=options.debug)

    # It patches `triton.language` anew whenever a kernel calls a function. Once for each module in a launch is enough.
    launch, call, patched_modules = InterpretedFunction.run, InterpretedFunction.__call__, set()

    def launch_afresh(kernel, *args, **settings):
        patched_modules.clear()
        return launch(kernel, *args, **settings)

    def call_patching_once(function, *args, **keywords):
        if function.fn.__module__ in patched_modules:
            return function.rewrite()(*args, **keywords)
        patched_modules.add(function.fn.__module__)
        return call(function, *args, **keywords)

    InterpretedFunction.run, InterpretedFunction.__call__ = launch_afresh, call_patching_once
