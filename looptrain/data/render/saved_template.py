from looptrain.data.render.preamble import saved_template as saved_template
