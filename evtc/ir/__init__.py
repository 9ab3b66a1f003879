"""The intermediate representations: graphs of interned nodes, and the stages that they are lowered to."""
