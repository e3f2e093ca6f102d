site_name: rlcore
site_description: Reinforcement-learning experiments as one loop
theme:
  name: material
  font: false
  features: [content.code.copy, navigation.top, toc.follow]
markdown_extensions:
  - tables
  - pymdownx.superfences
  - toc:
      permalink: true
validation:
  links:
    anchors: warn
plugins:
  - search
  - mkdocstrings:
      handlers:
        python:
          # `make docs` installs the package here, with hooks/ and the others inside it.
          paths: [.build/tree]
          options:
            docstring_style: google
            docstring_options:
              warn_missing_types: false
              warn_unknown_params: false
            heading_level: 2
            members_order: source
            merge_init_into_class: true
            separate_signature: true
            show_root_heading: true
            show_signature_annotations: true
            show_source: false
